"""A parameter server on Ray, with psrt's objects: `pip install ray`, then `python examples/ray_objects.py`.

Each step goes on with the first three of four gradients, which the servers add up. No process imports torch.
"""

import os
import time

import numpy as np
import ray

import psrt.objects

TASKS, NEEDED, STEPS, FEATURES = 4, 3, 12, 100_000


def true_weights() -> np.ndarray:
    return np.random.default_rng(0).normal(size=FEATURES).astype(np.float32)


def compute_gradient(store: psrt.objects.Client, step: int, task: int) -> None:
    weights = store.get(f"weights {step}", timeout=60)  # the task may start before they exist
    noise = np.random.default_rng([step, task]).normal(scale=0.1, size=FEATURES).astype(np.float32)
    time.sleep(0.3 * (task == step % TASKS))  # someone is always late
    store.put(f"gradient {step} of task {task}", weights - true_weights() + noise)


def main() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init("local", num_cpus=TASKS + 1, include_dashboard=False, object_store_memory=100 << 20)
    remote_gradient = ray.remote(compute_gradient)
    weights = np.zeros(FEATURES, np.float32)
    with psrt.objects.serve(servers=2) as store:
        started = []
        for step in range(STEPS):
            started.append([remote_gradient.remote(store, step, task) for task in range(TASKS)])
            store.put(f"weights {step}", weights)
            total, used = store.reduce([f"gradient {step} of task {t}" for t in range(TASKS)], k=NEEDED, timeout=60)
            weights -= 0.5 * total / len(used)
            error = np.mean((weights - true_weights()) ** 2)
            print(f"step {step}: tasks {sorted(int(name.split()[-1]) for name in used)}, error {error:.5f}")
        for step, tasks in enumerate(started):
            ray.get(tasks)
            for name in (f"weights {step}", *(f"gradient {step} of task {task}" for task in range(TASKS))):
                store.delete(name)
    ray.shutdown()


if __name__ == "__main__":
    main()
