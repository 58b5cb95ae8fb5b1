"""A `.fusee` file's start-up beside ONNX Runtime's, its steady speed, and the memory that processes share."""
