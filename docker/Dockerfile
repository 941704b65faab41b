# From the root of the repository:
#
#   docker build -f docker/Dockerfile --target server -t psrt-server .
#   docker build -f docker/Dockerfile --target worker -t psrt-worker .

FROM python:3.11-bookworm AS wheel
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src

# A server or the scheduler. It has no torch.
FROM python:3.11-slim-bookworm AS server
COPY constraints.txt docker/server-requirements.txt /opt/psrt/
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --constraint /opt/psrt/constraints.txt --requirement /opt/psrt/server-requirements.txt \
    && pip install --no-cache-dir --no-deps /wheels/psrt-*.whl
USER 65534
ENV DMLC_ROLE=server
# Process 1 ignores signals that it has no handler for, and Python has one for SIGINT.
STOPSIGNAL SIGINT
CMD ["bpslaunch"]

# PyPI's torch brings its own CUDA libraries, and the NVIDIA container runtime adds the driver.
# The full base image has the compiler that torch.compile needs.
FROM python:3.11-bookworm AS worker
COPY constraints.txt /opt/psrt/
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --constraint /opt/psrt/constraints.txt /wheels/psrt-*.whl cupy-cuda13x \
    && useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENV DMLC_ROLE=worker NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["psrt", "doctor"]
