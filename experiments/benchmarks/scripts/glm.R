# Rscript glm.R <binomial | negative_binomial> <folder>: a timed fit with its standard errors.
arguments <- commandArgs(trailingOnly = TRUE)
path <- function(name) file.path(arguments[2], name)
numbers <- function(name) readBin(path(name), "double", file.size(path(name)) / 8)

y <- numbers("y")
x <- matrix(numbers("x"), length(y))
trials <- numbers("weights")
invisible(loadNamespace("MASS"))
seconds <- system.time({
  fit <- if (arguments[1] == "binomial") glm(y ~ x, binomial, weights = trials) else MASS::glm.nb(y ~ x)
  errors <- sqrt(diag(vcov(fit)))
})[["elapsed"]]
writeBin(c(seconds, unname(coef(fit))), path("result"))
