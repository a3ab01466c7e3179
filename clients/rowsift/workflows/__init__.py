"""Work of several steps, which the client arranges. `rowsift.Client` is the way in."""
