"""Each folder tests the package of lehr that has its name. What tests share is in `support`."""
