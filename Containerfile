# The image that `cargo xtask dist` makes, for those who build with an engine:
#
#   podman build -t localhost/outfall:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo xtask dist && tar -xzf target/dist/outfall-*-linux-*.tar.gz outfall

FROM scratch
COPY --from=build /source/outfall /outfall
ENV PATH=/
ENTRYPOINT ["/outfall"]
