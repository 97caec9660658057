# Rscript fixest.R <feols | fepois> <folder>: a timed fit of a panel, with errors clustered by worker.
arguments <- commandArgs(trailingOnly = TRUE)
path <- function(name) file.path(arguments[2], name)
numbers <- function(name) readBin(path(name), "double", file.size(path(name)) / 8)

factors <- c("worker", "firm", "year")
panel <- as.data.frame(sapply(c("y", "a", "b", "c", "d", factors), numbers, simplify = FALSE))
panel[factors] <- lapply(panel[factors], as.integer)
estimate <- getExportedValue("fixest", arguments[1])
model <- y ~ a + b + c + d | worker + firm + year
# The first call loads the package's code, which is not timed.
invisible(estimate(y ~ a | year, head(panel, 1000), cluster = ~worker, notes = FALSE))
seconds <- system.time({
  fit <- estimate(model, panel, cluster = ~worker, notes = FALSE)
  errors <- fixest::se(fit)
})[["elapsed"]]
writeBin(c(seconds, unname(coef(fit)), as.numeric(errors)), path("result"))
