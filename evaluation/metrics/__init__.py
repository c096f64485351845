"""The data sets' scorers, and the metrics that apply to any data set."""
