"""What training jobs and manifests share: records, labels, the watch loop, stopping, and why a job waits."""
