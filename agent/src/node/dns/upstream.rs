//! Asks the servers in a network's `dns`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hickory_proto::op::{Edns, Message, MessageType, Query, ResponseCode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::cache::Question;

pub const PORT: u16 = 53;
/// The largest datagram that crosses any IPv6 path in one piece.
pub const PAYLOAD: u16 = 1232;
/// For each server. Stub resolvers wait for 5 s, which leaves time for a second one.
const TIMEOUT: Duration = Duration::from_secs(2);
/// As many as resolv.conf takes.
const MOST_SERVERS: usize = 3;

/// Tries the servers in order. Returns the first good answer, with the server that gave it.
pub async fn ask(
    servers: &[IpAddr],
    query: &Query,
    question: &Question,
) -> Result<(Message, IpAddr)> {
    let mut last = Err(anyhow!("there is no server to ask"));
    for &server in servers.iter().take(MOST_SERVERS) {
        // Each query has a new random id and a new port, which a forged answer would have to guess.
        let (mut request, mut edns) = (Message::query(), Edns::new());
        request.metadata.recursion_desired = true;
        request.metadata.checking_disabled = question.checking_disabled;
        edns.set_max_payload(PAYLOAD).set_dnssec_ok(question.dnssec_ok);
        request.add_query(query.clone()).set_edns(edns);
        match timeout(TIMEOUT, exchange((server, PORT).into(), &request)).await {
            Ok(Ok(answer)) => match answer.metadata.response_code {
                ResponseCode::NoError | ResponseCode::NXDomain => return Ok((answer, server)),
                _ => last = Ok((answer, server)),
            },
            _ if last.is_ok() => {}
            Ok(Err(error)) => last = Err(error.context(server)),
            Err(_) => last = Err(anyhow!("{server} does not answer")),
        }
    }
    last
}

async fn exchange(server: SocketAddr, request: &Message) -> Result<Message> {
    let answer_in = |bytes: &[u8]| {
        Message::from_vec(bytes).ok().filter(|answer| {
            answer.metadata.id == request.metadata.id
                && answer.metadata.message_type == MessageType::Response
                && answer.queries == request.queries
        })
    };
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, wire) = (UdpSocket::bind((any, 0)).await?, request.to_vec()?);
    socket.connect(server).await?;
    socket.send(&wire).await?;
    let mut buffer = vec![0; 4096];
    let answer = loop {
        let length = socket.recv(&mut buffer).await?;
        if let Some(answer) = answer_in(&buffer[..length]) {
            break answer;
        }
    };
    if !answer.metadata.truncation {
        return Ok(answer);
    }
    drop(socket);
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, &wire).await?;
    answer_in(&read_framed(&mut stream).await?).context("its answer is not for the query")
}

/// Over TCP a message follows its length.
pub async fn read_framed(stream: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let (length, mut message) = (stream.read_u16().await?, Vec::new());
    stream.take(length.into()).read_to_end(&mut message).await?;
    ensure!(message.len() == usize::from(length), "the message is cut short");
    Ok(message)
}

pub async fn write_framed(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> Result<()> {
    let length = u16::try_from(message.len())?.to_be_bytes();
    Ok(stream.write_all(&[&length, message].concat()).await?)
}
