# The server alone, without torch or vLLM. From the repository's root:
#   docker build -f deploy/Dockerfile -t kvshm .

# This image has the C compiler that the copier needs.
FROM python:3.12-bookworm AS build
COPY . /source
RUN /source/deploy/install-server.sh /opt/kvshm

FROM python:3.12-slim-bookworm
COPY --from=build /opt/kvshm /opt/kvshm
ENV PATH=/opt/kvshm/bin:$PATH
ENV KVSHM_URL=ipc:///dev/shm/kvshm.sock
# Only for cuda_ipc, where NVIDIA's runtime is asked to add the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute
# Engines must run as root, as this user, or in the group that --shm-group names.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["kvshm"]
CMD ["server", "--host", "ipc:///dev/shm/kvshm.sock", "--http-host", "0.0.0.0", "--l1-size-gb", "4"]
