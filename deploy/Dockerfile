# Build from the top of the checkout: docker build -f deploy/Dockerfile -t jobwatch .

FROM python:3.15-slim AS build
COPY . /source
RUN python -m venv /opt/jobwatch \
    && /opt/jobwatch/bin/pip install --no-cache-dir "/source[all]" "psycopg[binary]" PyMySQL

FROM python:3.15-slim
COPY --from=build /opt/jobwatch /opt/jobwatch
ENV PATH=/opt/jobwatch/bin:$PATH
# Mount config.yaml here, where every command looks by default.
WORKDIR /etc/jobwatch
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10187:10187
EXPOSE 10187
ENTRYPOINT ["jobwatch"]
CMD ["serve", "--web.listen-address=0.0.0.0:10187"]
