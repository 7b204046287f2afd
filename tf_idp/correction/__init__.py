"""The private slope and offsets that make a trained model's outputs true on average."""
