"""The errors at a pod's start that no retry will fix, in the words of Kubernetes, containerd and CRI-O.

Kubernetes tries again after every error. So one that is not listed here is waited out, for up to `start_timeout`.
"""

from __future__ import annotations

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# A container's reasons for waiting that are final whatever its message says.
PULL_REASONS = ("InvalidImageName", "ErrImageNeverPull", "SignatureValidationFailed")
PULL = _any_of(
    # There is no such image. containerd also says "not found" of a layer or a snapshot that it has just collected.
    r"(?s:^(?!.*(content digest|snapshot\b.* does not exist)).*\bnot found)",
    r"404 Not Found|manifest unknown|name unknown|repository name not known|invalid reference format",
    # It is not for this node.
    r"no match for platform|no image found in (manifest list|image index)|no matching manifest",
    # The registry refuses the credentials.
    r"401 Unauthorized|403 Forbidden|\b(unauthorized|denied): |pull access denied|authorization failed",
    r"authentication required|access to the (requested )?resource is (denied|not authorized)",
    r"no basic auth credentials|invalid username/password",
    # The node's own settings rule the image out.
    r"certificate signed by unknown authority|certificate is valid for|HTTP response to HTTPS client",
    r"short name mode is enforcing|did not resolve to an alias|Source image rejected",
)
MISSING_OBJECT = _any_of(
    r'(secret|configmap|persistentvolumeclaim|resourceclaimtemplate\S*) "[^"]+" not found',
    r"non-existent \w+ key|couldn't find key \S+ in (Secret|ConfigMap)",
)
# In the words of runc, and of crun.
MISSING_PROGRAM = _any_of(r"exec: .*(not found|no such file|permission denied)", r"executable file `.*` not found")
CONTAINER_SETTINGS = _any_of(
    r"runAsNonRoot|breaks non-root policy",
    r"missing value for |must not be an absolute path|must not contain '\.\.'",  # of a subPathExpr
    r"no command specified",
)
POD_CREATION = _any_of(
    r"is invalid",
    # A policy that could not decide in time also denies the request.
    r"(?s:denied (the )?request(?!.*(deadline exceeded|timed out|i/o timeout|Client\.Timeout)))",
    r"violates PodSecurity|unable to validate against any",
    r'(serviceaccount|RuntimeClass) "[^"]+" not found|no PriorityClass with name',
    r"must specify|usage per (Container|Pod) is|ratio per (Container|Pod) is|insufficient quota to match",
    r"because it is being terminated",
)
