# Build from the repository's root: docker build -f deploy/Dockerfile --target station .
FROM python:3.14-slim-trixie AS base
RUN useradd --system --create-home fedgame && install -d -o fedgame -m 700 /state
ENV FEDGAME_STATE=/state FEDGAME_COORDINATOR_STATE=/state PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/requirements.txt
COPY . /source
VOLUME /state
ENTRYPOINT ["fedgame-edge"]

FROM base AS station
RUN pip install '/source[modbus,ocpp,xlsx]'
USER fedgame
CMD ["join"]

FROM base AS coordinator
RUN apt-get update && apt-get install -y --no-install-recommends mosquitto && rm -rf /var/lib/apt/lists/*
# PyPI's torch brings gigabytes of CUDA libraries, which only a GPU needs: --build-arg TORCH=cuda selects it.
ARG TORCH=cpu
# --no-deps, because PyTorch's index may lack the pinned versions of torch's dependencies. The next step adds them.
RUN case "$TORCH" in \
      cpu) pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch ;; \
      cuda) ;; \
      *) echo "TORCH must be cpu or cuda, got $TORCH" >&2; exit 1 ;; \
    esac
RUN pip install '/source[coordinator]'
USER fedgame
EXPOSE 8880 8883 8884
CMD ["coordinator", "serve"]
