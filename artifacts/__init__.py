"""S3 and images."""
