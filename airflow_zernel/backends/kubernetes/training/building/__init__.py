"""Turn a record and its target options into the Kubernetes objects of a training job."""
