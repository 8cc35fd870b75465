# docs/deployment.md says how to run it, and how far it has been checked.
#
#     docker build -t draftgraph .                                 # for a CPU
#     docker build -t draftgraph --build-arg 'EXTRAS=[cuda]' .     # for a GPU

# The full image has a C++ compiler, which the slim one lacks.
FROM python:3.11-bookworm AS build
ARG EXTRAS=""
COPY . /src
RUN python -m venv /opt/draftgraph \
    && /opt/draftgraph/bin/pip install --no-cache-dir "/src${EXTRAS}"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --home-dir /cache --create-home draftgraph
COPY --from=build /opt/draftgraph /opt/draftgraph
ENV PATH=/opt/draftgraph/bin:$PATH DRAFTGRAPH_CACHE=/cache/draftgraph HF_HOME=/cache/huggingface
USER 10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
# A first start downloads and builds its model.
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s \
    CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["engine", "serve", "--http", "0.0.0.0:8000"]
