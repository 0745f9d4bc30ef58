# Builds the image with torch's CUDA build, and passes an NVIDIA GPU through. The host needs the NVIDIA Container Toolkit.
#
#   docker compose --file compose.yaml --file compose.gpu.yaml up --build --detach
services:
  coordinator:
    build:
      args: {TORCH: cuda}
    shm_size: 4gb  # the worker processes of `coordinator pretrain` pass batches through /dev/shm
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
