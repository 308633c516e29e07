create table orders (item text, count int);
