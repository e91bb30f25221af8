# What the last output of a failed process means. The first entry that matches counts, and a user's come before these.
# `patterns` are regular expressions. `advice` is optional: each cause has its own.

- cause: hardware
  patterns:
    - uncorrectable (ECC|NVLink) error
    - CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE
    - fallen off the bus
    - GPU is lost
    - 'Xid \([^)]*\): (48|64|74|79|95|119|120)\b'

- cause: driver
  patterns:
    - Driver/library version mismatch
    - unsupported display driver / cuda driver combination
    - CUDA driver version is insufficient
    - NVIDIA driver on your system is too old
    - CUDA driver initialization failed
    - 'Error 802: system not yet initialized'

- cause: gpu_out_of_memory
  patterns:
    - (CUDA|HIP) out of memory
    - 'CUDA error: out of memory'
    - Cuda failure (2 )?'out of memory'
    - CUBLAS_STATUS_ALLOC_FAILED
    - 'RESOURCE_EXHAUSTED: Out of memory'  # JAX

# Before disk_full, since exhausted shared memory says "No space left on device" too.
- cause: shared_memory
  patterns:
    - insufficient shared memory \(shm\)
    - 'killed by signal: Bus error'
    - Error while creating shared memory segment
    - unable to write to file </torch_
    - unable to allocate shared memory\(shm\)
    - No space left on device.*/dev/shm|/dev/shm.*No space left on device

- cause: disk_full
  patterns:
    - \[Errno 28\]
    - No space left on device
    - Disk quota exceeded
    - PytorchStreamWriter failed writing file
    - inline_container\.cc.*unexpected pos  # all that newer versions of torch.save say

- cause: host_out_of_memory
  patterns:
    - "DefaultCPUAllocator: (can't allocate memory|not enough memory)"
    - ^(\S*Array)?MemoryError\b
    - \[Errno 12\] Cannot allocate memory

- cause: port_in_use
  patterns:
    - EADDRINUSE
    - "[Aa]ddress already in use"

- cause: diverged
  patterns:
    - Current loss scale already at minimum

- cause: import_error
  patterns:
    - No module named 'airflow_zernel'
  advice: 'The job finds it through PYTHONPATH. Add to that, and do not replace it: PYTHONPATH=.:$PYTHONPATH.'

- cause: import_error
  patterns:
    - '^(ModuleNotFoundError|ImportError)\b'
    - ': No module named \S+'

- cause: user_error
  patterns:
    - an illegal memory access
    - device-side assert triggered
  advice: >-
    This is usually a bad index in the script: run it with CUDA_LAUNCH_BLOCKING=1 to find the line. If it happens on one
    host only, suspect that GPU.

# A rank that waits in vain says the same, so `network` counts only if nothing else explains the failure.
- cause: network
  patterns:
    - Watchdog caught collective operation timeout
    - ncclSystemError
    - Rendezvous(Connection|Timeout)Error
    - DistNetworkError
    - DistStoreError
    - Timed out waiting \d+ms for (send|recv) operation
    - connectFullMesh failed
    - NCCL communicator was aborted
    - Invalid access of peer GPU memory over nvlink

# An echo is never the cause: it says that another rank has gone.
- cause: echo
  patterns:
    - Connection (closed|reset) by (remote )?peer
    - Connection was likely closed
    - Socket unexpectedly closed
    - ncclRemoteError
    - Broken pipe
    - ChildFailedError

# A script and a machine can both cause these, so the script is not blamed.
- cause: unknown
  patterns:
    - 'CUDA error: (unspecified launch failure|unknown error)'
    - CUDA unknown error
    - CUDA-capable device.* busy or unavailable
    - No CUDA GPUs are available
    - nccl(UnhandledCuda|Internal)Error
  advice: >-
    The script or the machine may be at fault. See nvidia-smi and the kernel's log there, and try another machine.
