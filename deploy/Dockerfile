# From the repository's root: docker build -f deploy/Dockerfile -t shardwell .
# The image serves once it is given SHARDWELL_TOKEN. For workers, add PyTorch and your script to it.
FROM rust:1-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
COPY . /source
RUN python3 -m venv /build && /build/bin/pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
# PyTorch looks its user's name up, and keeps caches in the home folder.
RUN useradd --uid 10001 --user-group --create-home shardwell
# Kubernetes can tell only from a number that the user is not root.
USER 10001
EXPOSE 7470
CMD ["shardwell", "serve", "--listen", "0.0.0.0:7470"]
