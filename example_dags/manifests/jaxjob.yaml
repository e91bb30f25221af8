# Fits a small network to a sine wave. Each worker has half of the data, and they average their gradients.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sine-script
data:
  train.py: |
    import os

    import jax
    import jax.numpy as jnp

    env = os.environ
    rank, size = int(env["PROCESS_ID"]), int(env["NUM_PROCESSES"])
    jax.distributed.initialize(f"{env['COORDINATOR_ADDRESS']}:{env['COORDINATOR_PORT']}", size, rank)


    def error(weights, x):
        hidden = jnp.tanh(x[:, None] * weights[0] + weights[1])
        return jnp.mean((hidden @ weights[2] - jnp.sin(x)) ** 2)


    def step(weights, x):
        loss, gradient = jax.lax.pmean(jax.value_and_grad(error)(weights, x), "workers")
        return weights - 0.02 * gradient, loss


    devices, step = jax.local_device_count(), jax.pmap(step, "workers")
    weights = jnp.stack([0.5 * jax.random.normal(jax.random.key(0), (3, 16))] * devices)
    x = jnp.linspace(-3, 3, 256 * size * devices)[rank::size].reshape(devices, -1)
    for number in range(1, int(env["STEPS"]) + 1):
        weights, loss = step(weights, x)
        if number == 1 or number % 50 == 0:
            print(f"step {number} loss {loss.addressable_data(0).item():.5f}", flush=True)
---
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata:
  name: sine
spec:
  jaxReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: jax
              image: "{{ params.image }}"
              command: [python3, /script/train.py]
              env:
                - {name: STEPS, value: "{{ params.steps }}"}
              volumeMounts:
                - {name: script, mountPath: /script}
          volumes:
            - name: script
              configMap: {name: sine-script}
