//! UMEM, rings and sockets for Linux's AF_XDP.
