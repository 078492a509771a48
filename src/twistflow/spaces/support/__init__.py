"""The support of x: the bounds that the user gives, and those that the pairs show."""
