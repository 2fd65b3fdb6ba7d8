# PLEAT_UPSTREAM=openai PLEAT_ADMIN_TOKEN=... POSTGRES_PASSWORD=... docker compose -f deploy/compose.yml up
services:
  pleat:
    build: ..
    ports: ["127.0.0.1:8787:8787"]
    environment:
      PLEAT_UPSTREAM: ${PLEAT_UPSTREAM:?name the upstream}
      PLEAT_ADMIN_TOKEN: ${PLEAT_ADMIN_TOKEN:?choose a token}
      PLEAT_DATABASE: postgres://pleat@postgres/pleat
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    volumes: ["journal:/data"]
    stop_grace_period: 130s
    depends_on: [postgres]

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: pleat
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]

  prometheus:
    image: prom/prometheus:v2.42.0
    secrets: [admin_token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.2.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../dashboards/provisioning:/etc/grafana/provisioning:ro
      - ../dashboards/grafana:/var/lib/grafana/dashboards/pleat:ro

secrets:
  admin_token:
    environment: PLEAT_ADMIN_TOKEN

volumes:
  journal:
  postgres:
  prometheus:
