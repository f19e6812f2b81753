"""The transaction behind ``CaptureSession``: capture, vote, commit and release. No CUDA."""
