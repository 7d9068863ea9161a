"""What the tests share: formats written a second time, a float64 reference, a case builder and a checker."""
