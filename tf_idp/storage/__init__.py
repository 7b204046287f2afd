"""Safe writing of files. Imports no TensorFlow."""
