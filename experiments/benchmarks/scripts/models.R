# Rscript models.R <model> <folder>: a timed fit with its standard errors.
arguments <- commandArgs(trailingOnly = TRUE)
path <- function(name) file.path(arguments[2], name)
numbers <- function(name) readBin(path(name), "double", file.size(path(name)) / 8)

model <- arguments[1]
trials <- numbers("weights")
x <- matrix(numbers("x"), length(trials))
y <- drop(matrix(numbers("y"), length(trials)))
package <- switch(model, tobit = , weibull = "survival", zero_inflated_poisson = "pscl", "MASS")
suppressMessages(library(package, character.only = TRUE))
seconds <- system.time({
  fit <- switch(model,
    binomial = glm(y ~ x, binomial, weights = trials),
    huber = rlm(y ~ x),
    negative_binomial = glm.nb(y ~ x),
    ordinal = polr(factor(y) ~ x, Hess = TRUE),
    tobit = survreg(Surv(y, y > 0, type = "left") ~ x, dist = "gaussian"),
    weibull = survreg(Surv(y[, 1], y[, 2]) ~ x),
    zero_inflated_poisson = zeroinfl(y ~ x | x[, 1:2])
  )
  errors <- sqrt(diag(vcov(fit)))
})[["elapsed"]]
others <- switch(model, ordinal = fit$zeta, tobit = , weibull = log(fit$scale))
writeBin(unname(c(seconds, coef(fit), others)), path("result"))
