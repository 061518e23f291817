"""Many runs from one run file: which they are, where they lie, and how they rank. `cli` starts them."""
