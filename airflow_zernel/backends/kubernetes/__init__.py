"""Jobs on Kubernetes: one backend with two strategies, `training` and `manifests`, over `common` and `api`."""
