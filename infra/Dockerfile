# Build from the repository's root: docker build -f infra/Dockerfile .
FROM python:3.11.14-slim-bookworm AS build
COPY . /src
RUN python -m venv /opt/turngate \
    && /opt/turngate/bin/pip install --no-cache-dir -c /src/constraints.txt /src

FROM python:3.11.14-slim-bookworm
COPY --from=build /opt/turngate /opt/turngate
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home turngate
ENV PATH=/opt/turngate/bin:$PATH
USER 10001
WORKDIR /home/turngate
EXPOSE 7470 7471 7480
ENTRYPOINT ["turngate"]
CMD ["--help"]
