# One image for every service, worker and vLLM. From the repository's root:
#   docker build -f deploy/Dockerfile -t rowsift:0.1.0 .
# `--build-arg EXTRA=services` leaves vLLM out. image-lock.txt has the version of every library, for this Python.
FROM python:3.12-slim AS build
ARG EXTRA=vllm
RUN python -m venv /opt/rowsift
COPY pyproject.toml README.md LICENSE deploy/image-lock.txt /source/
COPY clients /source/clients
COPY services /source/services
RUN /opt/rowsift/bin/pip install --no-cache-dir --constraint /source/image-lock.txt "/source[${EXTRA}]"

FROM python:3.12-slim
# Triton compiles a small launcher for each kernel when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home rowsift
COPY --from=build /opt/rowsift /opt/rowsift
# Some clusters mount the driver at this library path.
ENV PATH=/opt/rowsift/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 7340
CMD ["rowsift", "serve", "--listen=0.0.0.0:7340"]
