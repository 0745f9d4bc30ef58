# Mosquitto runs in the coordinator's container, since `serve` restarts it to cut off a revoked station.
#
#   docker compose run --rm coordinator coordinator init --host fleet.example.org
#   docker compose up --detach
#   docker compose exec coordinator fedgame-edge coordinator invite NAME --timezone ZONE
#
# The page listens beyond the container's loopback, so it is at https://127.0.0.1:8880/ and needs its token:
#
#   docker compose exec coordinator cat /state/page-token
#
# For a GPU, see compose.gpu.yaml.
services:
  coordinator:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: coordinator
    command: [coordinator, serve, --page, "0.0.0.0:8880"]
    init: true
    restart: unless-stopped
    ports: ["8883:8883", "8884:8884", "127.0.0.1:8880:8880"]
    ulimits: {nofile: 65536}  # one descriptor for each connected station
    volumes: ["state:/state"]

volumes:
  state:
