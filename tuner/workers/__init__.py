"""The processes that compile and measure. Any of them may crash or hang at the cost of one request."""
