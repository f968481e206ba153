"""PyTorch parts shared by the neural estimators."""
