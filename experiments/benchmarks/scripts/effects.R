# Rscript effects.R <formula> <call> <folder>: time a call on `fit`, a logistic fit that is not timed.
arguments <- commandArgs(trailingOnly = TRUE)
path <- function(name) file.path(arguments[3], name)
suppressMessages(library(marginaleffects))

files <- setdiff(list.files(arguments[3]), "result")
frame <- as.data.frame(sapply(files, function(name) readBin(path(name), "double", file.size(path(name)) / 8)))
if ("g" %in% files) frame$g <- factor(frame$g)
fit <- glm(as.formula(arguments[1]), binomial, frame)
seconds <- system.time(result <- suppressMessages(eval(parse(text = arguments[2]))))[["elapsed"]]
writeBin(c(seconds, as.double(result)), path("result"))
