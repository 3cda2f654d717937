"""HPL's input file, HPL.dat."""
