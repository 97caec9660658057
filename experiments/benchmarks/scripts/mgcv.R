# Rscript mgcv.R <bam | gam> <gaussian | binomial> <basis> <threads> <folder>: a timed fit of four smooths.
arguments <- commandArgs(trailingOnly = TRUE)
path <- function(name) file.path(arguments[5], name)
suppressMessages(library(mgcv))

frame <- as.data.frame(matrix(readBin(path("frame"), "double", file.size(path("frame")) / 8), ncol = 5))
names(frame) <- c("a", "b", "c", "d", "y")
formula <- reformulate(sprintf("s(%s, k = 20, bs = '%s')", names(frame)[1:4], arguments[3]), "y")
seconds <- system.time({
  fit <- if (arguments[1] == "bam") {
    bam(formula, arguments[2], frame, discrete = TRUE, nthreads = as.integer(arguments[4]))
  } else {
    gam(formula, arguments[2], frame, method = "REML")
  }
  errors <- sqrt(diag(vcov(fit)))
})[["elapsed"]]
found <- predict(fit, frame[1:1000, ], se.fit = TRUE, discrete = FALSE)
writeBin(c(seconds, as.vector(found$fit), as.vector(found$se.fit)), path("result"))
