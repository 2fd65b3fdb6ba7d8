FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --system --create-home --home-dir /data pleat
COPY --from=build /usr/local/bin/pleat /usr/local/bin/pleat
USER pleat
ENV PLEAT_LISTEN=0.0.0.0:8787 PLEAT_DATA_DIR=/data
VOLUME /data
EXPOSE 8787
ENTRYPOINT ["pleat"]
CMD ["serve"]
