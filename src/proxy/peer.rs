//! The other end of a connection, and which local account it belongs to.

use std::fmt;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use super::calling_process::CallingProcess;
use crate::runtime::blocking;

const LOOKUP_DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_millis(10), Duration::from_millis(100)];

pub struct Peer {
    address: SocketAddr,
    /// pleat's own end of the connection.
    listener: SocketAddr,
    /// The kernel is asked once, and only if a request needs the answer.
    holder: OnceLock<Option<SocketHolder>>,
    process: OnceLock<Option<CallingProcess>>,
}

/// The process that has a socket open, according to the kernel.
#[derive(Clone, Copy)]
struct SocketHolder {
    user: u32,
    /// On Linux this is the socket's inode, and on macOS the id of its process.
    id: u32,
}

impl Peer {
    pub fn new(address: SocketAddr, listener: SocketAddr) -> Self {
        Self {
            address: canonical(address),
            listener: canonical(listener),
            holder: OnceLock::new(),
            process: OnceLock::new(),
        }
    }

    /// Whether the connection belongs to the user who started pleat. It is false where the system cannot tell.
    pub fn is_owner(&self) -> bool {
        #[cfg(unix)]
        return self.user() == Some(rustix::process::geteuid().as_raw());
        #[cfg(not(unix))]
        false
    }

    pub fn user(&self) -> Option<u32> {
        self.holder().map(|holder| holder.user)
    }

    /// The process at the other end, if that is one of the owner's.
    pub(super) fn process(&self) -> Option<&CallingProcess> {
        let find = || self.holder().filter(|_| self.is_owner())?.process();
        self.process.get_or_init(|| blocking(find)).as_ref()
    }

    fn holder(&self) -> Option<SocketHolder> {
        *self.holder.get_or_init(|| holder_of_socket(self.address, self.listener))
    }
}

impl SocketHolder {
    /// Finds the process that holds the socket. A harness's children can hold it too, and a process shows no
    /// environment while it starts a program or exits. In that case another holder is tried, or the same one a moment
    /// later.
    fn process(self) -> Option<CallingProcess> {
        let mut without_variables = None;
        for pause in LOOKUP_DELAYS {
            std::thread::sleep(pause);
            for process in self.process_ids().filter_map(CallingProcess::read) {
                if process.has_variables {
                    return Some(process);
                }
                without_variables = Some(process);
            }
        }
        without_variables
    }

    fn process_ids(self) -> Box<dyn Iterator<Item = u32>> {
        if cfg!(target_os = "macos") {
            return Box::new(std::iter::once(self.id));
        }
        let socket = std::path::PathBuf::from(format!("socket:[{}]", self.id));
        let has_socket = move |process: &u32| {
            let mut files = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
            files.any(|file| file.path().read_link().is_ok_and(|target| target == socket))
        };
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let processes: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        // A harness is usually among the newest processes.
        Box::new(processes.into_iter().rev().filter(has_socket))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, text: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(text, "{}", self.address)?;
        self.user().map_or(Ok(()), |user| write!(text, " (local user id {user})"))
    }
}

/// Turns an IPv4-mapped IPv6 address into a plain IPv4 address.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Asks the kernel who holds the socket that is connected from `source` to `destination`.
#[cfg(target_os = "linux")]
fn holder_of_socket(source: SocketAddr, destination: SocketAddr) -> Option<SocketHolder> {
    use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
    use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
    use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};

    const ANY_COOKIE: [u8; 8] = [0xff; 8];
    let mut question = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if source.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address: source.ip(),
            source_port: source.port(),
            destination_address: destination.ip(),
            destination_port: destination.port(),
            interface_id: 0,
            cookie: ANY_COOKIE,
        },
    }));
    question.header.flags = NLM_F_REQUEST;
    question.finalize();
    let mut bytes = vec![0; question.buffer_len()];
    question.serialize(&mut bytes);

    // The kernel answers before `send` returns, so the read never has to wait.
    let kernel = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_SOCK_DIAG).ok()?;
    kernel.set_non_blocking(true).ok()?;
    kernel.send(&bytes, 0).ok()?;
    let answer = NetlinkMessage::deserialize(&kernel.recv_from_full().ok()?.0).ok()?;
    let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(socket)) = answer.payload else { return None };
    // Reject two misleading answers: a closed socket has no inode and may appear to be root's, and if no socket is
    // connected, the kernel describes one that listens on the same port.
    let is_held = socket.header.inode != 0 && socket.header.socket_id.destination_port == destination.port();
    is_held.then_some(SocketHolder { user: socket.header.uid, id: socket.header.inode })
}

/// macOS reports a socket's processes but not its user, so the user is looked up from the process.
#[cfg(target_os = "macos")]
fn holder_of_socket(source: SocketAddr, destination: SocketAddr) -> Option<SocketHolder> {
    use netstat2::{AddressFamilyFlags, ProtocolFlags, ProtocolSocketInfo};
    use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

    let is_wanted = |socket: &ProtocolSocketInfo| {
        let ProtocolSocketInfo::Tcp(tcp) = socket else { return false };
        let ends = [(tcp.local_addr, tcp.local_port), (tcp.remote_addr, tcp.remote_port)];
        ends.map(|end| canonical(end.into())) == [source, destination]
    };
    blocking(|| {
        let mut sockets = netstat2::iterate_sockets_info(AddressFamilyFlags::all(), ProtocolFlags::TCP).ok()?.flatten();
        let process = Pid::from_u32(*sockets.find(|it| is_wanted(&it.protocol_socket_info))?.associated_pids.first()?);
        let mut system = System::new().ok()?;
        let user_alone = ProcessRefreshKind::nothing().with_user(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[process]), false, user_alone);
        Some(SocketHolder { user: **system.process(process)?.effective_user_id()?, id: process.as_u32() })
    })
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn holder_of_socket(_source: SocketAddr, _destination: SocketAddr) -> Option<SocketHolder> {
    None
}

#[cfg(all(test, any(target_os = "linux", target_os = "macos")))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_is_the_owner_s_only_while_a_process_holds_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap();
        let (_accepted, client_address) = listener.accept().unwrap();
        assert!(Peer::new(client_address, address).is_owner());
        drop(client);
        assert_eq!(Peer::new(client_address, address).user(), None);
    }

    #[test]
    fn a_listener_on_the_caller_s_port_does_not_vouch_for_it() {
        let [other, own] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        assert_eq!(Peer::new(other.local_addr().unwrap(), own.local_addr().unwrap()).user(), None);
    }
}
