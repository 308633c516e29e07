FROM debian
COPY <<END /srv/site/index.html
It works.
END
EXPOSE 8000
CMD ["bash"]
