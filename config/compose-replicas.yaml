# Three replicas behind nginx, at http://127.0.0.1:3000/mcp.
#
#   export BRIDGE_TOKEN=$(openssl rand -hex 32) STORE_PASSWORD=$(openssl rand -hex 32) SERVER_IMAGE=your-server
#   docker compose -f config/compose-replicas.yaml up --build
name: mcp-sse-bridge-replicas

services:
  # It must listen on 0.0.0.0:8000.
  server:
    image: ${SERVER_IMAGE:?set SERVER_IMAGE to the image of your SSE server}
    restart: unless-stopped

  # It needs no disk: replicas register their sessions again when it comes back empty.
  store:
    image: valkey/valkey:8-alpine
    command: [valkey-server, --save, "", --requirepass, "${STORE_PASSWORD:?set STORE_PASSWORD}"]
    restart: unless-stopped

  # Each replica advertises its container's address by itself.
  bridge-1: &replica
    build: ..
    command: [--replica-name, bridge-1]
    environment:
      MCPBRIDGE_URL: http://server:8000/sse
      MCPBRIDGE_TOKEN: ${BRIDGE_TOKEN:?set BRIDGE_TOKEN to the token that clients must send}
      # If the server keeps nothing in a connection, this lets restarts fail no call.
      # MCPBRIDGE_STATELESS_UPSTREAM: "true"
      MCPBRIDGE_STORE: redis://:${STORE_PASSWORD}@store:6379
    depends_on: [server, store]
    stop_grace_period: 55s # --drain-timeout for its own calls, and again for those that it relays
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65536
  bridge-2:
    <<: *replica
    command: [--replica-name, bridge-2]
  bridge-3:
    <<: *replica
    command: [--replica-name, bridge-3]

  # nginx resolves names as it starts: reload it when a replica's container has been made anew.
  balancer:
    image: nginx:stable-alpine
    volumes:
      - ./nginx-replicas.conf:/etc/nginx/conf.d/default.conf:ro
    ports:
      - 127.0.0.1:3000:3000 # plain HTTP: add TLS before you widen this
    depends_on: [bridge-1, bridge-2, bridge-3]
    restart: unless-stopped
