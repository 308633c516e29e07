FROM databases
RUN useradd postgres && install -d -o postgres -m 700 /data /run/postgresql && ln -s /usr/lib/postgresql/*/bin /pg
COPY --chmod=755 entrypoint.sh /
ENV PATH=/pg:$PATH PGDATA=/data PGUSER=shop
USER postgres
VOLUME /data
STOPSIGNAL SIGINT
ENTRYPOINT ["/entrypoint.sh"]
CMD ["postgres", "-c", "shared_buffers=8MB"]
