# torch's wheels bring CUDA's libraries and the container runtime brings the driver, so no CUDA image is needed.
FROM debian:bookworm-slim

# The compiler and Python's headers stay: Triton builds its launchers at the first start.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home --home-dir /var/lib/rimuru rimuru

# torch is most of the image, and has a layer of its own that a change to the source leaves alone.
COPY constraints.txt /src/
RUN python3 -m venv /opt/rimuru && /opt/rimuru/bin/pip install --no-cache-dir -c /src/constraints.txt torch
COPY . /src/
RUN /opt/rimuru/bin/pip install --no-cache-dir -c /src/constraints.txt /src

ENV PATH=/opt/rimuru/bin:$PATH HOME=/var/lib/rimuru NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /var/lib/rimuru
EXPOSE 8000
ENTRYPOINT ["rimuru", "serve", "--host", "0.0.0.0"]
