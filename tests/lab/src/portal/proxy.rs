//! A TCP proxy into a namespace, which gives its connections to several servers in turn.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;

use anyhow::Result;
use nix::sys::socket;

use crate::netns::Netns;

/// It stops accepting when it is dropped.
pub struct Proxy(TcpListener);

impl Proxy {
    pub fn start(listener: TcpListener, into: &Netns, servers: Vec<SocketAddr>) -> Result<Self> {
        let (accepting, into) = (listener.try_clone()?, into.clone());
        thread::spawn(move || {
            for (client, address) in
                accepting.incoming().map_while(Result::ok).zip(servers.iter().cycle())
            {
                if let Ok(server) = into.enter(|| Ok(TcpStream::connect(address)?)) {
                    thread::spawn(move || join(&client, &server));
                }
            }
        });
        Ok(Self(listener))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        socket::shutdown(self.0.as_raw_fd(), socket::Shutdown::Both).ok();
    }
}

fn join(one: &TcpStream, other: &TcpStream) {
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Write).ok();
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(one, other));
        copy(other, one);
    });
}
