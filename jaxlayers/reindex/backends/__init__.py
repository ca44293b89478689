"""The kernels that compute the sums and dots of one device."""
