"""What rules do with tensors. It is imported only once there is something to read or build."""
