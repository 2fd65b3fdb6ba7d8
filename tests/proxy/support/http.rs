//! Just enough HTTP to stall, split and hang up at will.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

/// A request or a reply.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub fn number(&self, header: &str) -> u64 {
        self.header(header).unwrap().parse().unwrap()
    }

    pub fn path(&self) -> &str {
        self.first_line.split(' ').nth(1).unwrap()
    }

    pub fn status(&self) -> u16 {
        self.path().parse().unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {}", self.text()))
    }
}

pub struct Wire(pub BufReader<TcpStream>);

impl Wire {
    pub fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn connect(port: u16) -> io::Result<Self> {
        TcpStream::connect(("127.0.0.1", port)).map(Self::new)
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.0.get_mut().write_all(bytes.as_ref()).is_ok()
    }

    pub fn request(&mut self, target: &str, headers: &[(&str, &str)], body: &[u8]) {
        let usual =
            [("host", "127.0.0.1"), ("authorization", "Bearer sk-secret-caller"), ("content-type", "application/json")];
        let usual = usual.into_iter().filter(|(name, _)| headers.iter().all(|(own, _)| own != name));
        let lines: String =
            usual.chain(headers.iter().copied()).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        self.write(
            [format!("{target} HTTP/1.1\r\n{lines}content-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat(),
        );
    }

    pub fn reply(&mut self, status: u16, headers: &str, body: impl AsRef<[u8]>) {
        let head = format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n", body.as_ref().len());
        self.write([head.as_bytes(), body.as_ref()].concat());
    }

    pub fn json(&mut self, status: u16, body: &Value) {
        self.reply(status, "content-type: application/json\r\n", body.to_string());
    }

    pub fn start_stream(&mut self) {
        self.write("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n");
    }

    /// An empty chunk ends the stream.
    pub fn chunk(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.write([format!("{:x}\r\n", bytes.as_ref().len()).as_bytes(), bytes.as_ref(), b"\r\n"].concat())
    }

    pub fn stream(&mut self, body: impl AsRef<[u8]>, piece: usize) {
        self.start_stream();
        body.as_ref().chunks(piece).chain([&[][..]]).for_each(|piece| _ = self.chunk(piece));
    }

    /// Blocks until the other side hangs up.
    pub fn wait_for_close(&mut self) -> bool {
        self.0.read(&mut [0]).map_or_else(|error| error.kind() == io::ErrorKind::ConnectionReset, |read| read == 0)
    }

    pub fn close(&mut self) {
        let _ = self.0.get_ref().shutdown(std::net::Shutdown::Both);
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.0.read_line(&mut line)? == 0 {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(line.trim_end().to_owned())
        }
    }

    pub fn head(&mut self) -> io::Result<Message> {
        let mut message = Message { first_line: self.line()?, ..Message::default() };
        while let Some((name, value)) = self.line()?.split_once(':') {
            message.headers.push((name.to_owned(), value.trim().to_owned()));
        }
        Ok(message)
    }

    pub fn next_chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?];
        self.0.read_exact(&mut chunk)?;
        self.line().map(|_| chunk)
    }

    pub fn read_until(&mut self, text: &str) -> String {
        let mut read = String::new();
        while !read.contains(text) {
            read += &String::from_utf8(self.next_chunk().unwrap()).unwrap();
        }
        read
    }

    pub fn read(&mut self) -> io::Result<Message> {
        let mut message = self.head()?;
        if message.header("transfer-encoding").is_some() {
            while let chunk = self.next_chunk()?
                && !chunk.is_empty()
            {
                message.body.extend(chunk);
            }
        } else {
            message.body = vec![0; message.header("content-length").map_or(0, |length| length.parse().unwrap())];
            self.0.read_exact(&mut message.body)?;
        }
        Ok(message)
    }
}

pub fn events(data: &[Value]) -> String {
    data.iter().map(|data| format!("data: {}\n\n", data.as_str().map_or(data.to_string(), str::to_owned))).collect()
}
