# The project has not built this image. docs/containers.md says how to build and run it.
# The base is a Debian or an Ubuntu with Python 3.11 or later, and best with PyTorch 2.11 or later.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

# Triton and torch.compile need gcc and g++, and the headers of the image's Python, which may not be the
# distribution's default one. A vendor's image may have its own InfiniBand stack, which must stay.
RUN apt-get update \
    && export DEBIAN_FRONTEND=noninteractive \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && headers="$(python3 -c 'import sysconfig; print(sysconfig.get_paths("posix_prefix")["include"])')" \
    && if [ ! -f "$headers/Python.h" ]; then \
        apt-get install -y --no-install-recommends "lib$(basename "$headers")-dev"; \
    fi \
    && echo '#include <Python.h>' | gcc -fsyntax-only -I "$headers" -x c - \
    && if ! ldconfig -p | grep -q libibverbs.so.1; then \
        apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers ibverbs-utils; \
    fi \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /tmp/trainmark/
COPY src /tmp/trainmark/src
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "/tmp/trainmark[parquet]" && rm -rf /tmp/trainmark

# A vendor's entry point prints banners, and may read standard input.
ENTRYPOINT []
CMD ["trainmark", "--help"]
