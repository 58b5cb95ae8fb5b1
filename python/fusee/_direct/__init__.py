"""`fusee.compile`, which traces Python without Dynamo."""
