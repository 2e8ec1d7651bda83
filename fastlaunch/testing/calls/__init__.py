"""The recording driver's functions, by subject. `fake_cuda_api` joins them."""
