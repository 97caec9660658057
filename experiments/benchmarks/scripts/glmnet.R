# Time glmnet or cv.glmnet for external.py. Arguments: the family, further options, and a folder of arrays.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
folder <- arguments[length(arguments)]
options <- if (length(arguments) > 2) eval(parse(text = paste0("list(", arguments[2], ")"))) else list()

read <- function(name) readBin(file.path(folder, name), "double", file.size(file.path(folder, name)) / 8)
write <- function(name, values) writeBin(as.double(values), file.path(folder, name))

shape <- read("shape")
if (file.exists(file.path(folder, "indptr"))) {
  x <- Matrix::sparseMatrix(i = read("indices"), p = read("indptr"), x = read("x"), dims = shape, index1 = FALSE)
} else {
  x <- matrix(read("x"), shape[1], shape[2])
}
y <- read("y")
folds <- read("folds")
given <- c(list(quote(x), quote(y), family = arguments[1], lambda = read("strengths")), options)
run <- function() {
  if (any(folds > 0)) do.call(cv.glmnet, c(given, list(foldid = folds)))$glmnet.fit else do.call(glmnet, given)
}

# The first call also loads code, so a quick one is repeated.
seconds <- system.time(fit <- run())[["elapsed"]]
if (seconds < 5) seconds <- min(seconds, system.time(run())[["elapsed"]])
write("seconds", seconds)
write("a0", fit$a0)
write("beta", as.matrix(if (is.list(fit$beta)) do.call(rbind, fit$beta) else fit$beta))
