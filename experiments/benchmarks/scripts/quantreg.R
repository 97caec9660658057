# Rscript quantreg.R <level> <folder>: a timed quantile fit, by Portnoy and Koenker's preprocessing.
suppressMessages(library(quantreg))
arguments <- commandArgs(trailingOnly = TRUE)
path <- function(name) file.path(arguments[2], name)
numbers <- function(name) readBin(path(name), "double", file.size(path(name)) / 8)

y <- numbers("y")
x <- cbind(1, matrix(numbers("x"), length(y)))
run <- function() suppressWarnings(rq.fit(x, y, tau = as.double(arguments[1]), method = "pfn"))
seconds <- min(replicate(2, system.time(fit <<- run())[["elapsed"]]))
writeBin(unname(c(seconds, coef(fit))), path("result"))
