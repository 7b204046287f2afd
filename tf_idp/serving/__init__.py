"""Export for TF Serving. `reader`, and all that it uses, imports no TensorFlow."""
